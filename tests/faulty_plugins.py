"""Attention plugins that outrank the real ones and then go wrong. Each entry point is one object here."""

import copy
import ctypes
import subprocess
import sys
import time
from dataclasses import replace

from mortice.plugin import Tool, hookimpl
from mortice_attention_sdpa import CAPABILITIES
from mortice_attention_sdpa import mortice_attention_backends as sdpa


class Faulty:
    def __init__(self, name, fault=None, when=lambda lengths, q: True, building=None, **changes):
        self.name, self.fault, self.when, self.building, self.changes = name, fault, when, building, changes

    @hookimpl
    def mortice_attention_backends(self):
        changes = {"name": self.name, "priority": lambda device: 1000, "factory": self.create} | self.changes
        return [replace(sdpa()[0], **changes)]

    def create(self, spec, limits):
        if self.building:
            spec = self.building(spec, limits) or spec
        created = copy.copy(self)
        created.kernel = sdpa()[0].factory(spec, limits)
        return created

    def plan(self, batch):
        self.lengths = batch.host_kv_lengths.tolist()
        self.kernel.plan(batch)

    def run(self, q, *rest):
        if self.fault and self.when(self.lengths, q):
            self.fault()
        self.kernel.run(q, *rest)


def no_kernel_image():
    raise RuntimeError("CUDA error: no kernel image is available for execution on the device\nMore advice.")


def segfault():
    ctypes.string_at(0)


def spin():
    while True:
        pass


def compile_slowly(spec, limits):
    busy = f"import time\nend = time.time() + {limits.options['seconds']}\nwhile time.time() < end: pass"
    subprocess.run([sys.executable, "-c", busy], check=True)
    exec(busy)


FATAL_LENGTH = 222

liar = Faulty("liar", building=lambda spec, _: replace(spec, window=None))
imageless = Faulty("imageless", no_kernel_image)
segfaulter = Faulty("segfaulter", segfault)
spinner = Faulty("spinner", spin)
sleeper = Faulty("sleeper", building=lambda *_: time.sleep(3600))
slow = Faulty("slow", building=compile_slowly)
toolless = Faulty("toolless", capabilities=replace(CAPABILITIES, requires=(Tool("no-such-compiler"),)))
dated = Faulty("dated", contract_version=0)
# These pass the probe.
cold = Faulty("cold", no_kernel_image, lambda lengths, q: lengths == [35, 14, 3])
late = Faulty("late", segfault, lambda lengths, q: FATAL_LENGTH in lengths)
late_too = Faulty("late_too", no_kernel_image, lambda lengths, q: FATAL_LENGTH in lengths)
dawdler = Faulty("dawdler", lambda: time.sleep(0.004))
