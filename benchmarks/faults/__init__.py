"""Seeded faults under load, then an audit of everything against a brute-force count."""
