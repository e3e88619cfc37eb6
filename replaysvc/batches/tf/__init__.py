"""Batches in tf.data. Importing a module of this package imports TensorFlow."""
