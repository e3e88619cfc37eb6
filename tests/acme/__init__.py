import tests.acme_setup  # noqa: F401  (it must come before any import of acme)
