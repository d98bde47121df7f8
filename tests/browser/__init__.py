"""This file makes the directory a package, so that `scope="package"` fixtures end with it."""
