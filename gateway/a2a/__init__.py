"""Calls to and from agents, over A2A."""
