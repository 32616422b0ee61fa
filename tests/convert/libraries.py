"""Real libraries' models. Each library is imported only by the tests that use it."""


def torchvision_model(name, **options):
    import torchvision

    return torchvision.models.get_model(name, num_classes=10, **options)


def timm_model(name):
    import timm

    return timm.create_model(name, num_classes=10)


def language_model(family, head):
    import transformers

    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4}
    if family == "T5":
        sizes = {"d_model": 64, "num_layers": 2, "num_heads": 4, "d_ff": 96, "d_kv": 16}
    elif family != "Bert":
        sizes |= {"num_key_value_heads": 2, "head_dim": 16}
    tokens = {"vocab_size": 50, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    config = getattr(transformers, f"{family}Config")(intermediate_size=96, **sizes, **tokens)
    return getattr(transformers, family + head)(config)
