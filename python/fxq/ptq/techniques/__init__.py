"""The accuracy techniques, and the driver that gathers statistics for them."""
