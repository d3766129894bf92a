"""The page of `stepwell ui`, and its server: a client of `stepwell.remote` that never imports torch."""
