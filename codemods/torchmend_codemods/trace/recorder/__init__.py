"""The recorder. A copy of this package runs in the user's interpreter, Python 3.8 or newer.

It imports only the standard library, and is handed torch once the user's code has imported it.
"""
