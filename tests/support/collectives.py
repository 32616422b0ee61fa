"""Which collectives a call makes."""

from torch.profiler import ProfilerActivity, profile


def collectives_during(action):
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        result = action()
    return [event.name for event in profiler.events() if event.name.startswith("c10d::")], result
