"""The supervisor's side of the reserved tables: its status, and what clients ask and report."""
