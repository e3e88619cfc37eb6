"""What a process tells its servers about its adders and readers, for the page and for `peek`."""
