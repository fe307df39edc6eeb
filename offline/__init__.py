"""Imports, training sets, analysis and the traffic simulator."""
