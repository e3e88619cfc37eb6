"""The buffer in the learner's process: a ring of steps, and the views that sample it.

    add -> writer -> block -> ring <- selector: which steps <- viewer: what they become <- sample

Nothing here opens a socket.
"""
