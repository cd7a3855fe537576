"""The typed, functional `Program`, with its printer, verifier, reference interpreter and clean-up pass."""

from shardwright.ir.index import Index
from shardwright.ir.interpret import interpret
from shardwright.ir.op import Body, Kind, Op, Strides
from shardwright.ir.passes import rewrite, simplify
from shardwright.ir.program import Node, Number, Origin, Phase, Program, Shape, Type, Value, literal, stamp
from shardwright.ir.signature import Signature
from shardwright.ir.structure import Boundary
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
    "Shape",
    "Signature",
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
