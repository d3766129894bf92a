"""The bus: signals, their events, and who hears them."""
