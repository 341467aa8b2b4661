"""Comparing box losses: studies, their statistics, and the regression simulation."""
