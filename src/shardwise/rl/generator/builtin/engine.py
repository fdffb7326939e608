"""The model's life in the built-in engine: made empty, filled by pulls, freed and woken."""

from pathlib import Path
from typing import Any

import torch

from shardwise.base.memory import MemoryUse
from shardwise.rl.generator.adapter_files import read_adapters
from shardwise.rl.generator.builtin.padded_decoder import PaddedDecoder
from shardwise.rl.generator.builtin.routes import RouteRecorder
from shardwise.rl.generator.builtin.scheduler import Decoder, Scheduler
from shardwise.rl.generator.builtin.slot_decoder import SlotDecoder
from shardwise.rl.generator.engine import NO_TOKENS, Output, connect
from shardwise.rl.generator.settings import BUILTIN_BATCH, BUILTIN_BATCH_ON_AN_ACCELERATOR, GeneratorSetup
from shardwise.rl.model import linears, norms, packed, routing
from shardwise.rl.model.build import on_meta
from shardwise.rl.model.lora import Adapters, load_base
from shardwise.rl.model.parking import Parking
from shardwise.rl.model.rotary import Rotary
from shardwise.rl.model.vision import Vision
from shardwise.rl.records.arrays import Ids
from shardwise.rl.records.requests import Request
from shardwise.weights import device
from shardwise.weights.adapters.describe import describe
from shardwise.weights.adapters.huggingface import compute_buffers
from shardwise.weights.adapters.module import materialise
from shardwise.weights.checkpoint import quantised
from shardwise.weights.sync.connection import Pulled
from shardwise.weights.sync.prefetch import Prefetch

_TOKENS_A_READ = 8  # on an accelerator; a CPU has nothing to wait for, and would pay for rows that have ended


class BuiltinEngine:
    def __init__(self, setup: GeneratorSetup, tokenizer: Any) -> None:
        self._setup, self._tokenizer, self._on = setup, tokenizer, device.select(setup.devices[0])
        self._dtype = device.compute_dtype(setup.model.dtype, self._on)
        self._model = on_meta(setup.model.path, self._dtype)
        self._routing = routing.examine(self._model) if setup.records_routing else None
        self._adapters = Adapters(self._model, setup.lora, self._dtype) if setup.lora.rank else None
        dequantises = setup.files and quantised.is_dequantised(Path(setup.model.path))
        if setup.files and not (self._adapters or dequantises):
            self._model = type(self._model).from_pretrained(setup.model.path, dtype=self._dtype).to(self._on)
        materialise(self._model.requires_grad_(False), self._on)
        compute_buffers(self._model)
        if self._adapters or dequantises:
            load_base(self._model, setup.model.path, setup.budget)
        if self._adapters and setup.files:
            read_adapters(self._adapters, setup.files.adapter)
        self._vision = Vision(setup.model.path, setup.model.image_options)
        self._freed: list[tuple[torch.UntypedStorage, int]] = []
        self._base = Parking("host", Path())
        self._synced = self._adapters or self._model
        self._connection = connect(self._synced, setup)
        self._prefetch = Prefetch(self._connection)
        self._scheduler: Scheduler | None = None  # made for the first request, as its decoder's trials need the weights

    @property
    def decoder(self) -> Decoder | None:
        return self._scheduler.decoder if self._scheduler else None

    @property
    def capacity(self) -> int:
        return self._scheduler.capacity if self._scheduler else self._most_rows(sized_by_memory=True)

    def add(self, id: int, request: Request, begun: Ids = NO_TOKENS, turn: int | None = None) -> None:
        self._scheduler = self._scheduler or self._make_scheduler()
        self._scheduler.add(id, request, begun, turn)

    def abort(self, id: int) -> Output:
        assert self._scheduler
        return self._scheduler.abort(id)

    def step(self) -> list[Output]:
        return self._scheduler.step() if self._scheduler else []

    def queued(self) -> list[int]:
        return self._scheduler.queued() if self._scheduler else []

    def start_fetch(self, address: str, version: int, timeout: float) -> None:
        self._prefetch.start(address, version, timeout)

    def has_fetched(self) -> bool:
        return self._prefetch.has_ended()

    def pull(self, address: str, version: int, timeout: float) -> Pulled:
        if self.decoder:
            self.decoder.forget()
        pulled = self._connection.pull(address, version, timeout)
        if self._connection.shares:  # the run's metric counts the weights that arrive, also if nothing is copied
            return Pulled(sum(piece.nbytes for piece in describe(self._synced).pieces), pulled.rise)
        return pulled

    def give_back_weights(self) -> None:
        if self._connection.shares:
            device.synchronize({self._on} - {device.HOST})  # steps that were queued for aborted rows still read them
            self._connection.suspend()

    def disconnect(self) -> None:
        self._connection.close()

    def sleep(self) -> None:
        """What a pull brings is dropped. LoRA's base, which none does, waits on the host."""
        self.give_back_weights()
        self._connection.suspend()
        if self.decoder:
            self.decoder.forget()
            self.decoder.release()
        for parameter in () if self._connection.shares else self._synced.parameters():
            if nbytes := (storage := parameter.untyped_storage()).nbytes():
                self._freed.append((storage, nbytes))
                storage.resize_(0)
        if self._adapters and self._on != device.HOST:
            self._base.park(each for each in self._model.parameters() if each.untyped_storage().nbytes())
        device.return_freed_memory()

    def wake_weights(self) -> None:
        self._base.unpark()
        for storage, nbytes in self._freed:
            storage.resize_(nbytes)
        self._freed = []

    def wake_cache(self) -> None:
        """The slots are made for the requests, when they come."""

    def memory_holders(self) -> list[MemoryUse]:
        nbytes = sum(parameter.nbytes for parameter in self._model.parameters())
        what = "weights, which are the trainer's own" if self._connection.shares else "weights"
        holders = [MemoryUse(what, self._on.type, nbytes, "model.dtype=bfloat16")]
        if isinstance(self.decoder, SlotDecoder) and self.decoder.slots:
            remedy = "generator.batch, rollout.max_new_tokens"
            holders.append(MemoryUse("slots for keys and values", self._on.type, self.decoder.nbytes, remedy))
        if isinstance(self.decoder, SlotDecoder) and self.decoder.prefixes.nbytes:
            what = "keys and values of earlier turns"
            holders.append(MemoryUse(what, self._on.type, self.decoder.prefixes.nbytes, "fewer rollout.prompts"))
        return holders

    def _make_scheduler(self) -> Scheduler:
        decoder = self._choose_decoder()
        rows = self._most_rows(sized_by_memory=isinstance(decoder, SlotDecoder))
        routes = RouteRecorder(self._model, self._routing, rows) if self._routing else None
        return Scheduler(decoder, self._tokenizer, rows, 1 if self._on == device.HOST else _TOKENS_A_READ, routes)

    def _most_rows(self, *, sized_by_memory: bool) -> int:
        usual = BUILTIN_BATCH_ON_AN_ACCELERATOR if sized_by_memory and self._on != device.HOST else BUILTIN_BATCH
        return self._setup.generator.batch or usual

    def _choose_decoder(self) -> Decoder:
        setup, rotary = self._setup, Rotary(self._model)
        linears.speed_up(self._model, self._on, self._dtype)
        norms.fuse(self._model, self._on, self._dtype)
        if setup.model.packing and packed.switch_on(self._model, self._on, self._dtype) is None:
            return SlotDecoder(self._model, self._vision, rotary, memory=setup.memory, longest=setup.longest)
        return PaddedDecoder(self._model, rotary)
