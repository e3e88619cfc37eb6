"""replay.yaml as a typed model, and the item types that follow from it."""
