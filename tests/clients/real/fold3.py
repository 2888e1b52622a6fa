"""Runs AlphaFold3's script on a shortened model: fold3.py voltur|stock|float32 SCRIPT ARGS."""

import runpy
import sys

import af3
from alphafold3.model import model
from voltur._cli import main

mode, script, *arguments = sys.argv[1:]


class Shortened(model.Model):
    def __init__(self, config):
        config.global_config.bfloat16 = "none" if mode == "float32" else "all"
        super().__init__(af3.shorten(config))


model.Model = Shortened
if mode == "voltur":
    sys.exit(main.main(["alphafold3", script, *arguments]))
sys.argv = [script, "--flash_attention_implementation=xla", *arguments]
runpy.run_path(script, run_name="__main__")
