def curves(folder):
    """The scalars below a folder, as TensorBoard itself reads them: by tag, values by step."""
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    found = {}
    for path in folder.rglob("events.out.tfevents.*"):
        reader = EventAccumulator(str(path)).Reload()
        for tag in reader.Tags()["scalars"]:
            found.setdefault(tag, {}).update((event.step, event.value) for event in reader.Scalars(tag))
    return found
