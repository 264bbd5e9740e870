"""Finds an optimizer's equal work on many matrices in a step, and puts it on stacks."""
