"""The typed, functional `Program`, with its printer, verifier, reference interpreter and simplification pass."""

from shardwright.ir.index import Index
from shardwright.ir.interpret import interpret
from shardwright.ir.op import Body, Kind, Node, Op, Value, literal, stamp
from shardwright.ir.passes import rewrite, simplify
from shardwright.ir.program import Program
from shardwright.ir.signature import Signature
from shardwright.ir.structure import Boundary, Origin, Phase, QualifiedName, State, StateRole
from shardwright.ir.types import Number, Shape, Strides, Type
from shardwright.ir.verify import verified, verify

__all__ = [
    "Body",
    "Boundary",
    "Index",
    "Kind",
    "Node",
    "Number",
    "Op",
    "Origin",
    "Phase",
    "Program",
    "QualifiedName",
    "Shape",
    "Signature",
    "State",
    "StateRole",
    "Strides",
    "Type",
    "Value",
    "interpret",
    "literal",
    "rewrite",
    "simplify",
    "stamp",
    "verified",
    "verify",
]
