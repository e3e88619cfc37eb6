"""The engine: a standalone program that runs Reverb's server for the supervisor.

dm-reverb exists only for Python 3.10 and 3.11, so this package often runs under another Python
than the rest of replaysvc. It imports only the standard library and its own modules.

Reverb has no option for several things that a service needs, and building our own would take
Bazel and TensorFlow's sources. So the engine patches the published binary in memory, by sending
its calls to four C functions elsewhere. `native` explains how.

    bind           `network`: listen on loopback only, on a port that no other server can share
    accept4        `admission`: refuse clients before the open files run out
    getpid         `__main__`: never hand a client a raw pointer
    deflateInit2_  `__main__`: save without compressing, which the supervisor does far faster
"""

# Raise this with any change to the messages that `__main__` describes.
PROTOCOL_VERSION = 1
# The engine logs this line after all that Reverb logs while loading a checkpoint.
LOADED_LINE = "loading has ended"
