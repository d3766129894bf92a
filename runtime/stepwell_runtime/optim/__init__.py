"""Optimizers and schedulers: reading `configure_optimizers`, and stepping what it returned."""
