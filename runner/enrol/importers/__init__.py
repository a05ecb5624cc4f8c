"""Turns what users launch with today into nodes and a job. Nothing is run, and no machine is contacted."""
