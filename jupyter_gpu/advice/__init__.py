"""Answers drawn from the readings: verdicts, who holds memory, which GPU, cooling, scaling."""
