"""A batch on its way to a learner, wherever it was drawn: iterators, mixtures and devices."""
