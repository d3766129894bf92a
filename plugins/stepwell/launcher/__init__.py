"""`stepwell run`: runs a script as `python` does, and has each of its fits go on from where it was interrupted.

`start` begins and ends one start of a command, and imports no torch. `plugin` is added to each trainer of the script.
The two share nothing but the files in `store`, so a fit may as well run in another process of the same start.
"""
