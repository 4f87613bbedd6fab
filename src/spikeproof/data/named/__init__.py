"""Data sets that are known by name.

`catalog` holds the facts about each published set. `locate` finds the user's copy of one, or has `downloads` fetch
it. `sets` reads that copy with the published split, and makes the sets that come with the package.
"""
