"""Jobs for benchmarks/turns.py. Their processes import this, so it imports nothing slow."""

import os
import time


def note(log, text):
    with log.open("a") as file:
        print(text, file=file)


def scripted(wait_for_turn, *, log, name, fault=None):
    if fault == "raises early":
        raise ValueError("no such model")
    note(log, f"{name} is ready")
    wait_for_turn()
    note(log, f"{name} starts")
    yield "part"
    if fault == "crashes":
        os._exit(3)
    note(log, f"{name} ends")
    yield "whole"


def hanging(wait_for_turn):
    time.sleep(600)
    yield
