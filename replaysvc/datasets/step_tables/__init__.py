"""A learner's copy of a step table, which follows the server's log."""
