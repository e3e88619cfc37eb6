"""Makes blocks of items or steps for `wire/writer`, and holds `add` back while there is no room."""
