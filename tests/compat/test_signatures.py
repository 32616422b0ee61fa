"""Every call and command line that a release took must still be taken, and mean the same."""

import pkgutil

import pytest

from tests.compat import descriptions, files


def positional(parameters):
    return [name for name, (kind, _) in parameters.items() if kind.startswith("POSITIONAL")]


@pytest.mark.parametrize(("release", "name"), files.listed("signatures"))
def test_a_released_call_still_binds(release, name):
    released = files.index(release)["signatures"][name]
    current = descriptions.parameters_of(pkgutil.resolve_name(name))
    assert {each: current.get(each) for each in released} == released
    assert positional(current)[: len(positional(released))] == positional(released)
    for added in current.keys() - released.keys():
        kind, default = current[added]
        assert default is not None or kind.startswith("VAR_"), f"{added} is new, and required"


@pytest.mark.parametrize("release", files.RELEASES)
def test_a_star_import_gives_the_released_names(release):
    assert descriptions.signatures().keys() >= files.index(release)["signatures"].keys()
    imported = {}
    exec("from syncnorm import *", imported)
    assert imported["functional"] is pkgutil.resolve_name("syncnorm.functional")
    assert isinstance(pkgutil.resolve_name("syncnorm:__version__"), str)


@pytest.mark.parametrize(("release", "command"), files.listed("commands"))
def test_a_command_keeps_its_flags(release, command):
    released = files.index(release)["commands"][command]
    current = descriptions.command_line()[command]
    for flag, old in released.items():
        assert set(current[flag]["choices"]) >= set(old["choices"]), flag
        assert current[flag] | {"choices": old["choices"]} == old, flag
    assert not [flag for flag in current.keys() - released.keys() if current[flag]["required"]]
