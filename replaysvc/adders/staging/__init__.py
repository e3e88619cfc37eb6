"""Holds an adder's recent steps, and makes the items of item tables from them."""
