"""A Llama model split by layers, whose stages run one step of many chats in one pass."""

from __future__ import annotations

import os
import zlib
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.nn.functional import scaled_dot_product_attention
from transformers.models.llama.modeling_llama import apply_rotary_pos_emb

import manyworld as mw
from local_replicas import ProblemError
from manyworld.serving import Request

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

#: A chat's keys and values by layer, each of the shape [1, heads, tokens, head size].
Cache = dict[int, tuple[torch.Tensor, torch.Tensor]]


def _load(loader: Any, name: str, **options: Any) -> Any:
    if name.startswith((".", "/")) and not Path(name).is_dir():
        raise ProblemError(f"there is no folder {name!r}")
    # Pools of threads would not survive the fork of a replica.
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
    torch.set_num_threads(1)
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call, unused-ignore]
    try:
        return loader.from_pretrained(name, **options)
    except (OSError, ValueError) as error:
        raise ProblemError(f"cannot load the model {name!r}: {error}") from None


def load_config(name: str) -> Any:
    config = _load(transformers.AutoConfig, name)
    if config.model_type != "llama":
        raise ProblemError(f"{name!r} is a {config.model_type} model, not a Llama")
    return config


def load_tokenizer(name: str) -> Any:
    tokenizer = _load(transformers.AutoTokenizer, name)
    if not tokenizer.chat_template:
        raise ProblemError(f"{name!r} has no chat template; use an instruction-tuned model")
    return tokenizer


def load_model(name: str) -> Any:
    config = load_config(name)
    model = _load(transformers.AutoModelForCausalLM, name, config=config, dtype=torch.float32)
    return model.eval().requires_grad_(False)


def end_tokens(name: str) -> set[int]:
    try:
        ends = _load(transformers.GenerationConfig, name).eos_token_id
    except ProblemError:  # That file is optional.
        ends = load_config(name).eos_token_id
    return set(ends) if isinstance(ends, list) else {ends}


def place(stage: Stage, device: str, threads: int) -> None:
    if device != "cpu":
        mw.warm_up(device)
    torch.set_num_threads(threads)
    stage.to(device)


def version_of(model: Any) -> str:
    """A checksum of the weights, so that no request passes through halves of two models."""
    checksum = 0
    for weights in model.parameters():
        checksum = zlib.crc32(weights.numpy(), checksum)
    return f"{checksum:08x}"


def prompt_of(tokenizer: Any, messages: list[dict[str, str]]) -> list[int]:
    encoded = tokenizer.apply_chat_template(
        messages, add_generation_prompt=True, return_dict=True, tokenizer_kwargs={"verbose": False}
    )
    return list(encoded["input_ids"])


def compact(steps: list[Request]) -> dict[str, torch.Tensor]:
    """A chat's tokens build the same cache in one step as they did in many."""
    return {"input": torch.cat([step["input"].torch() for step in steps])}


def sample(
    logits: torch.Tensor, temperature: float = 0.0, top_p: float = 1.0, draw: float = 0.0
) -> torch.Tensor:
    """Picks a token. The caller gives the random `draw`, in [0, 1), so that all replicas agree."""
    if temperature == 0:
        return logits.argmax(0, keepdim=True)
    chances = ((logits - logits.max()).double() / temperature).softmax(0)
    if top_p < 1:
        ranked, tokens = chances.sort(descending=True, stable=True)
        chances[tokens[1:][ranked.cumsum(0)[:-1] >= top_p]] = 0
    bounds = chances.cumsum(0)
    return torch.searchsorted(bounds, bounds[-1:] * draw, right=True)


class Stage(torch.nn.Module):
    """One of `stages` equal shares of the layers. The first also embeds, and the last predicts."""

    def __init__(self, model: Any, stage: int, stages: int) -> None:
        super().__init__()
        body, count = model.model, len(model.model.layers)
        if count < stages:
            raise ProblemError(f"{count} layer(s) cannot be split over {stages} stages")
        self.embed = body.embed_tokens if stage == 0 else torch.nn.Identity()
        self.rotary = body.rotary_emb
        self.layers = body.layers[count * stage // stages : count * (stage + 1) // stages]
        self.head = torch.nn.Sequential(body.norm, model.lm_head) if stage == stages - 1 else None

    def handle(self, batch: list[Request]) -> list[dict[str, torch.Tensor]]:
        """The handler for `run_batches`. The `params` of a step are the arguments of `sample`."""
        caches = [step.state.setdefault("cache", {}) for step in batch]
        outputs = self.forward([step["input"].torch() for step in batch], caches)
        if self.head is None:
            return [{"input": hidden} for hidden in outputs]
        pairs = zip(outputs, batch, strict=True)
        return [{"token": sample(logits, **step.params).cpu()} for logits, step in pairs]

    @torch.inference_mode()
    def forward(self, inputs: list[torch.Tensor], caches: list[Cache]) -> list[torch.Tensor]:
        """Each chat's hidden states, or at the last stage the logits of its next token.

        The chats' new tokens are laid end to end, so the weights are read once for all of them and
        nothing is padded. Only attention looks at one chat at a time.
        """
        device = self.rotary.inv_freq.device
        counts = [len(tokens) for tokens in inputs]
        starts = [cache[0][0].shape[2] if cache else 0 for cache in caches]
        positions = [torch.arange(s, s + n) for s, n in zip(starts, counts, strict=True)]
        hidden = self.embed(torch.cat([tokens.to(device) for tokens in inputs]))
        cos, sin = self.rotary(hidden, torch.cat(positions).to(device)[None])
        for index, layer in enumerate(self.layers):
            own, normed = layer.self_attn, layer.input_layernorm(hidden)
            queries, keys, values = (
                project(normed).view(1, len(hidden), -1, own.head_dim).transpose(1, 2)
                for project in (own.q_proj, own.k_proj, own.v_proj)
            )
            queries, keys = apply_rotary_pos_emb(queries, keys, cos, sin)
            chats = zip(caches, *(t.split(counts, 2) for t in (queries, keys, values)), strict=True)
            attended = torch.cat([_attend(index, *chat) for chat in chats], 2)
            hidden = hidden + own.o_proj(attended[0].transpose(0, 1).flatten(1))
            hidden = hidden + layer.mlp(layer.post_attention_layernorm(hidden))
        outputs = hidden.split(counts)
        if self.head is not None:
            outputs = self.head(torch.stack([states[-1] for states in outputs])).unbind()
        return list(outputs)


def _attend(
    layer: int, cache: Cache, queries: torch.Tensor, keys: torch.Tensor, values: torch.Tensor
) -> torch.Tensor:
    """Adds one chat's new tokens to its cache, and lets each see those up to itself."""
    old_keys, old_values = cache.get(layer) or (keys[:, :, :0], values[:, :, :0])
    keys, values = cache[layer] = torch.cat([old_keys, keys], 2), torch.cat([old_values, values], 2)
    old, new, mask = old_keys.shape[2], queries.shape[2], None
    if old and new > 1:
        mask = torch.ones(new, old + new, dtype=torch.bool, device=keys.device).tril(old)
    return scaled_dot_product_attention(
        queries, keys, values, mask, is_causal=not old, enable_gqa=True
    )
