"""What a checkpoint's config, or `--quantization`, says of how the weights are quantised."""

import math
import re
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from mortice.errors import MorticeError
from mortice.plugin import ModelDescription

GROUP_SIZES = (128, 64, 32, 16)
"""Those that kernels read. Other groups are split into these, and padded."""
_HEAD = r".*lm_head$"


@cache
def _packed_bits(code_bits: int, group: int, shares: int) -> float:
    """For each weight, when each input of a group has one chance in `shares` of being on this rank."""
    if not 0 < group <= 512:  # padding is a small part of a longer group
        group, shares = max(GROUP_SIZES), 1
    chances = [math.comb(group, n) * (shares - 1) ** (group - n) / shares**group for n in range(group + 1)]
    return min(
        sum(chance * -(-n // size) for n, chance in enumerate(chances)) * (size * code_bits + 32)
        for size in GROUP_SIZES
    ) / (group / shares)


@dataclass(frozen=True)
class Rule:
    """An exception, for the matrices whose names the pattern matches from their start."""

    pattern: str
    code_bits: int | None = None
    """`None` leaves them unquantised."""
    group: int = -1


@dataclass(frozen=True)
class Quantization:
    method: str
    """`gptq`, `awq`, `bitsandbytes`, or one of `ON_LOAD`."""
    code_bits: int
    group: int
    """Inputs that share a scale, or -1 for all."""
    act_order: bool = False
    zeros_less_one: str | None = None
    """Where GPTQ's first format took one from each zero point: in its own `field`, or in the whole `word`."""
    rules: tuple[Rule, ...] = ()
    """The first that matches holds. They are for estimates: a stored matrix's tensors say what it is."""

    @property
    def bits(self) -> float:
        """In memory for each weight, with scales and zero points."""
        return _packed_bits(self.code_bits, self.group, 1)

    def of(self, name: str) -> "Quantization | None":
        """What the config says of one matrix."""
        for rule in self.rules:
            if re.match(rule.pattern, name):
                return replace(self, code_bits=rule.code_bits, group=rule.group) if rule.code_bits else None
        return self


ON_LOAD = {"int8": Quantization("int8", 8, 64), "int4": Quantization("int4", 4, 64)}


def layer_bits(
    model: ModelDescription, quantization: Quantization | None, dense_bits: int, ranks: int
) -> float:
    """The mean over the layers' matrices. Those that share an input are merged, in the widest one's form."""
    if quantization is None:
        return dense_bits
    names, mlp_in = model.names, [name for name in (model.names.gate, model.names.up) if name]
    # With act-order, a rank that has some of the inputs has a part of every group, and pads each.
    shares = ranks if quantization.act_order else 1
    merged = [
        (names.qkv, (model.num_heads + 2 * model.num_kv_heads) * model.head_dim, 1),
        ([names.attention_out], model.num_heads * model.head_dim, shares),
        (mlp_in, len(mlp_in) * model.mlp_size, 1),
        ([names.down], model.mlp_size, shares),
    ]
    total = 0.0
    for layer in map(names.layer.format, range(model.num_layers)):
        for parts, size, split in merged:
            forms = [quantization.of(f"{layer}.{part}") for part in parts]
            total += size * max(
                _packed_bits(form.code_bits, form.group, split) if form else dense_bits for form in forms
            )
    return total / (model.num_layers * sum(size for _, size, _ in merged))


def resolve(stored: Quantization | None, asked: str | None) -> tuple[Quantization | None, list[str]]:
    """The quantisation to use, and notes, from the checkpoint's own and `--quantization`."""
    if asked is None or (stored and stored.method == asked):
        return stored, []
    if stored:
        raise MorticeError(
            f"--quantization {asked} does not apply to a checkpoint that {stored.method} has quantised: "
            "leave it out."
        )
    if asked == "bitsandbytes":
        return ON_LOAD["int8"], [
            "The checkpoint is not a bitsandbytes one, so it is quantised to Mortice's own int8 as it loads."
        ]
    if asked not in ON_LOAD:
        raise MorticeError(
            f"--quantization {asked} needs a checkpoint in that format, and this one is not quantised: "
            "use int8 or int4 to quantise it as it loads."
        )
    return ON_LOAD[asked], []


def read_quantization(config: dict[str, Any] | None) -> Quantization | None:
    """From a `quantization_config`. A `ValueError` names what is not supported."""
    if not config:
        return None
    method = str(config.get("quant_method")).lower()
    if config.get("load_in_4bit") or config.get("load_in_8bit"):
        quantization = _read_bitsandbytes(config)
    elif method in ("gptq", "awq"):
        quantization = _read_gptq_or_awq(method, config)
    else:
        raise ValueError(f"quantisation by {method!r} is not supported")
    for rule in quantization.rules:
        try:
            re.compile(rule.pattern)
        except re.error:
            raise ValueError(f"the quantisation config has the bad pattern {rule.pattern!r}") from None
    return quantization


def _read_bitsandbytes(config: dict[str, Any]) -> Quantization:
    skipped = [rf"(.*\.)?{re.escape(name)}(\.|$)" for name in config.get("llm_int8_skip_modules") or ()]
    bits, group = (4, 64) if config.get("load_in_4bit") else (8, -1)
    return Quantization("bitsandbytes", bits, group, rules=tuple(map(Rule, [*skipped, _HEAD])))


def _read_gptq_or_awq(method: str, config: dict[str, Any]) -> Quantization:
    layouts, widths = (("gptq", "gptq_v2"), (4, 8)) if method == "gptq" else (("gemm",), (4,))
    keys = ("checkpoint_format", "format") if method == "gptq" else ("version", "checkpoint_format", "format")
    layout = str(next((config[key] for key in keys if config.get(key)), layouts[0])).lower()
    if config.get("is_marlin_format"):
        layout = "marlin"
    if config.get("backend") == "llm-awq":
        layout = "llm-awq"
    if layout not in layouts:
        raise ValueError(f"{method} in the {layout!r} format is not supported, only {' and '.join(layouts)}")
    if config.get("pack_dtype", "int32") != "int32":
        raise ValueError(f"{method} packed into {config['pack_dtype']} is not supported, only int32")
    for extra in ("rotation", "adapter"):  # each changes what the model computes
        if config.get(extra):
            raise ValueError(f"{method} with the {extra!r} option is not supported")

    def sizes(given: dict[str, Any]) -> tuple[int, int]:
        bits, group = given.get("bits", 4), given.get("group_size", 128)
        if type(bits) is not int or bits not in widths:
            raise ValueError(
                f"{method} of {bits!r} bits is not supported, only {' and '.join(map(str, widths))}"
            )
        if type(group) is not int or (group < 1 and group != -1):
            raise ValueError(f"{method}'s group_size is {group!r}, and must be -1 or a positive integer")
        return bits, group

    rules = [] if config.get("lm_head") else [Rule(_HEAD)]
    for pattern, changes in (config.get("dynamic") or {}).items():
        left_out = pattern.startswith("-:")
        rules.append(
            Rule(pattern[2:]) if left_out else Rule(pattern.removeprefix("+:"), *sizes(config | changes))
        )
    rules += [Rule(f".*{re.escape(name)}") for name in config.get("modules_to_not_convert") or ()]
    if listed := config.get("modules_in_block_to_quantize"):
        rules.append(Rule(f"(?!.*({'|'.join(re.escape(name) for names in listed for name in names)})$)"))
    less_one = "word" if "gptqmodel" in str(config.get("meta")) else "field"
    act_order = method == "gptq" and bool(config.get("desc_act"))
    return Quantization(
        method, *sizes(config), act_order, less_one if layout == "gptq" else None, tuple(rules)
    )
