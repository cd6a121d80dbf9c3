"""Every message between the controller, hosts and children. Each travels as a line of JSON.

A host greets the controller and gets a `Setup`. For each job it gets an order and starts a child,
whose messages it passes on, from `Began` to `Done` or `Leaving`. The host's `Exited` ends the job.
Times are from `wire.clock`.
"""

from __future__ import annotations

from typing import Any, Literal, TypedDict

#: Seconds between two heartbeats.
INTERVAL = 0.25
#: After one of these the child waits for a `Receipt`, so that its earlier output arrives first.
NEEDS_RECEIPT = ("collected", "report", "debugging")


# Parts of messages


class Error(TypedDict):
    """An exception, or a fault that is reported like one."""

    type: str
    message: str
    #: Whether it only says that another rank has gone.
    echo: bool


class Imported(TypedDict):
    version: str | None
    path: str


class Farewell(TypedDict):
    """What a child says of itself once its test or script is over."""

    time: float
    #: As in `Beat`.
    counts: dict[str, int]
    #: Each top-level module from outside the standard library.
    imported: dict[str, Imported]
    #: The name and the reason of each shim in force.
    shims: dict[str, str]
    #: The libraries' modules that it had to import, which hosts then import ahead of later tests.
    learned: list[str]


class Session(TypedDict):
    """How a host repeats the controller's pytest session."""

    args: list[str]
    plugins: list[str]
    cwd: str
    path: list[str]
    pdb_rank: int


class Test(TypedDict):
    nodeid: str
    #: The distributions that it needs, which a warm host imports before it forks.
    libraries: list[str]
    #: A new folder that all ranks see.
    folder: str
    without_shims: list[str]
    #: A pickled Hypothesis example, in base64.
    example: str | None


# From the controller


class Setup(TypedDict):
    kind: Literal["setup"]
    device: str
    #: The module that runs jobs. A warm host calls its ``serve_warm``; a cold one runs it.
    entry: str
    warm: bool
    #: None where the jobs are scripts.
    session: Session | None
    #: Whether to fork even where imports have started threads.
    must_fork: bool
    #: The node ids of the test modules that are not to be imported.
    cold_modules: list[str]


class TestOrder(TypedDict):
    kind: Literal["test"]
    test: Test
    env: dict[str, str]
    #: The prefix of this job's keys in torchrun's store.
    name: str
    #: See `Farewell`.
    learned: list[str]


class ScriptOrder(TypedDict):
    kind: Literal["script"]
    #: The file with the script's `Plan`.
    plan: str
    env: dict[str, str]
    #: The interpreter of another stack, or None for the host's own.
    python: str | None
    #: A module whose ``prepare(order)`` the host calls first. It may return an adaptation.
    prepare: str | None


class Signal(TypedDict):
    """Kill the child, have it print its stacks or abort its groups, or stop a node's torchrun."""

    kind: Literal["kill", "dump", "abort", "stop"]


class Input(TypedDict):
    """The answer to a ``prompt``."""

    kind: Literal["input"]
    line: str


class Start(TypedDict):
    """To another node: start a torchrun."""

    kind: Literal["start"]
    arguments: list[str]
    env: dict[str, str]


# From a host


class Hello(TypedDict):
    kind: Literal["hello"]
    token: str
    #: Its rank, or from another node that node's number.
    name: int


class Lost(TypedDict):
    """Never sent. The controller's switchboard makes it up when a connection closes."""

    kind: Literal["lost"]


class Receipt(TypedDict):
    kind: Literal["receipt"]


class Spawned(TypedDict):
    kind: Literal["spawned"]
    pid: int


class Printed(TypedDict):
    kind: Literal["output"]
    stream: str
    text: str


class Stopped(TypedDict):
    kind: Literal["stopped"]
    signal: str


class Exited(TypedDict):
    kind: Literal["exited"]
    #: As in ``subprocess``, where -N means signal N.
    status: int
    time: float


class NotCollected(TypedDict):
    kind: Literal["not_collected"]
    text: str


class CannotFork(TypedDict):
    kind: Literal["cannot_fork"]
    text: str
    #: Where test modules alone are to blame, the reason for each, by node id.
    modules: dict[str, str]


# From a child


class Progress(TypedDict):
    """A cold child has collected its tests, has entered pdb, or wants a line for pdb."""

    kind: Literal["collected", "debugging", "prompt"]


class Began(TypedDict):
    kind: Literal["began"]
    #: For a test, digests of its own parameters and of those of all its function's tests.
    parameters: list[str] | None


class Beat(TypedDict):
    kind: Literal["beat"]
    time: float
    #: The main thread's frames, outermost first: file, line number, function and source line.
    stack: list[list[Any]]
    #: The collective that the main thread waits in.
    collective: str | None
    #: The names of other threads that may yet enter a collective.
    threads: list[str]
    #: The collectives that other threads wait in.
    waiting_threads: list[str]
    #: How many collectives it has entered in each of its process groups.
    counts: dict[str, int]
    #: The shortest timeout of those groups, in seconds.
    timeout: float | None
    #: Processor seconds so far, without the heartbeat's own.
    cpu: float


class Report(TypedDict):
    kind: Literal["report"]
    #: As pytest serialises it.
    report: dict[str, Any]
    error: Error | None
    #: The reason of an xfail marker that accepts any failure.
    xfail: str | None


class Warned(TypedDict):
    kind: Literal["warning"]
    #: The module and name of its class, and of each base class.
    classes: list[list[str]]
    message: str
    filename: str
    lineno: int


class Quit(TypedDict):
    """``pytest.exit`` was called, or the debugger was told to quit."""

    kind: Literal["quit"]
    text: str
    status: int | None


class Done(TypedDict):
    """A test has been through its whole protocol. The child stays until it is killed."""

    kind: Literal["done"]
    farewell: Farewell


class Raised(TypedDict):
    """An exception has ended a script."""

    kind: Literal["raised"]
    error: Error
    #: The names of its class and of the base classes.
    classes: list[str]
    #: Whether it came from pytest-zero3's own code.
    ours: bool
    #: Its traceback, in the form of `Beat`'s stack.
    stack: list[list[Any]]


class Leaving(TypedDict):
    """A script's interpreter is exiting."""

    kind: Literal["leaving"]
    farewell: Farewell


# What happened in a script. Where an event has a `line`, that is the script's file and line number.


class Adaptation(TypedDict):
    kind: Literal["adapted"]
    text: str


class Lacks(TypedDict):
    """A module that the script would have used, although it may go on without."""

    kind: Literal["lacks"]
    module: str


class Shimmed(TypedDict):
    kind: Literal["shim"]
    name: str


class Milestone(TypedDict):
    """ZeRO has begun its work, ``zero.Init`` in particular has, or an engine has taken a step.

    Or the script trains from the start, for want of the checkpoint that it was to resume from.
    Only ``step_ended`` comes more than once.
    """

    kind: Literal["started", "partitioning", "stepped", "checkpoint_wanted", "step_ended"]


class Excused(TypedDict):
    """The exception that is on its way says nothing about ZeRO, for this reason."""

    kind: Literal["excused"]
    error: str
    reason: str


class EngineBuilt(TypedDict):
    kind: Literal["engine"]
    stage: int
    size: int
    #: Whether some parameter is a placeholder between steps.
    partitioned: bool
    config: dict[str, Any]
    #: The packages whose code built it, such as ``transformers`` and ``accelerate``.
    builders: list[str]


class Traits(TypedDict):
    """Words that describe a model, such as its classes, by which a known bug is told."""

    kind: Literal["traits"]
    words: list[str]


Action = Literal[
    "loaded",
    "saved",
    "merged",
    "resized",
    "restored",
    "changed",
    "initialised",
    "written",
    "scheduled",
    "read",
]


class Checked(TypedDict):
    """A rank has checked its own part of a model whose weights were just set."""

    kind: Literal["checked"]
    action: Action
    name: str
    line: tuple[str, int] | None
    tensors: int
    #: Each has the fields of a `Finding`.
    findings: list[dict[str, Any]]


class Sketches(TypedDict):
    """One parameter's gradient in one step on one rank. Each list of floats is a sketch."""

    #: The elements of the parameter, and of the stretch that this rank updates.
    size: int
    held: int
    #: For an expert or a tensor-parallel rank's weight that not all ranks have, how many do.
    holders: int | None
    #: Under tensor parallelism, the key of a weight that is not sliced, of which each has a copy.
    copy_of: str | None
    #: Whether the optimizer is meant to get Muon's update in place of the gradient.
    is_muons: bool
    #: What the script set as the gradient of that stretch after the last backward, if it did.
    set: list[float] | None
    #: What backward computed in the first, the middle and the last micro-batches.
    computed: list[list[float]]
    #: Where the first gave it several gradients, as checkpointed segments do, all but the last.
    early: list[float]
    #: The sum of `computed`, for this rank's stretch alone.
    own: list[float]
    #: What the optimizer got for that stretch, and its sum of squares.
    given: list[float]
    squares: float


class MuonUpdate(TypedDict):
    """The sketches of a whole matrix that went into Muon's update, and of what came out."""

    size: int
    gradient: list[float]
    update: list[float]
    #: Whether the momentum that went in was other than zero.
    has_momentum: bool


class GradientsGiven(TypedDict):
    """An engine's inner optimizer has taken a step. Engines and steps count from 0."""

    kind: Literal["gradients"]
    engine: int
    step: int
    #: How many ranks have data of their own.
    replicas: int
    #: The loss scale, or None where the inner optimizer takes it out.
    scale: float | None
    #: The norm to clip to, or 0, and whether the norm is meant to be that of all `tensors`.
    clip: float
    is_norm_known: bool
    #: The share of a gradient that rounding may add in the micro-batches beyond three.
    drift: float
    tensors: dict[str, Sketches]
    #: Those that this rank made since the step before.
    updates: list[MuonUpdate]


class Looked(TypedDict):
    """The script has taken placeholders out of a model, or has counted their elements."""

    kind: Literal["looked"]
    counted: bool
    line: tuple[str, int] | None


class Chose(TypedDict):
    """The script has set an optional setting to other than its default."""

    kind: Literal["chose"]
    name: str
    #: As Python writes it, if that is short.
    value: str | None
    #: Such as ``LoraConfig``.
    place: str


class Measured(TypedDict):
    """A line of the script or of a library has taken the size of a placeholder."""

    kind: Literal["measured"]
    #: As ``peft/peft_model.py:298``.
    name: str
    source: str


class Ran(TypedDict):
    """A function has run that differs in the later release of a trial."""

    kind: Literal["ran"]
    #: As ``peft/peft_model.py:PeftModel.forward``.
    name: str


Event = (
    Adaptation
    | Lacks
    | Shimmed
    | Milestone
    | Excused
    | EngineBuilt
    | Traits
    | Checked
    | GradientsGiven
    | Looked
    | Chose
    | Measured
    | Ran
)


class Happened(TypedDict):
    kind: Literal["event"]
    event: Event


Order = TestOrder | ScriptOrder
FromController = Setup | Order | Signal | Input | Start
FromHost = Hello | Lost | Receipt | Spawned | Printed | Stopped | Exited | NotCollected | CannotFork
FromChild = Progress | Began | Beat | Report | Warned | Quit | Done | Raised | Leaving | Happened
Message = FromController | FromHost | FromChild
