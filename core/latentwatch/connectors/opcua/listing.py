"""List a server's variables, in the form of a mapping."""

import asyncio
from collections.abc import AsyncIterator, Callable
from pathlib import Path
from typing import NamedTuple

from asyncua import ua
from asyncua.ua.object_ids import ObjectIds

from latentwatch.connectors.address import Address
from latentwatch.connectors.opcua.session import Session, open_session

NODES_PER_CALL = 50

_PROPERTY = ua.NodeId(ua.Int32(ObjectIds.HasProperty))  # such as a unit or a range


class Variable(NamedTuple):
    node: str
    asset: str  # the name of its parent
    sensor: str  # its own name, or empty if its value is no number
    path: str
    value: str


def list_nodes(address: Address, folder: Path, found: Callable[[Variable], None]) -> None:
    async def run() -> None:
        async with open_session(address, folder) as session:
            async for variable in _variables(session):
                found(variable)

    asyncio.run(run())


async def _variables(session: Session) -> AsyncIterator[Variable]:
    """Breadth first from the folder `Objects`. Namespace 0 holds only the standard's own nodes."""
    root = session.nodes.objects.nodeid
    waiting: list[tuple[ua.NodeId, tuple[str, ...]]] = [(root, ())]
    seen = {root}
    for parent, path in waiting:  # which grows
        variables = []
        for child in await session.get_node(parent).get_children_descriptions():
            node = ua.NodeId(child.NodeId.Identifier, child.NodeId.NamespaceIndex)
            if node in seen or not node.NamespaceIndex or child.ReferenceTypeId == _PROPERTY:
                continue
            seen.add(node)
            if child.NodeClass in (ua.NodeClass.Object, ua.NodeClass.Variable):
                waiting.append((node, (*path, child.BrowseName.Name or "")))
            if child.NodeClass == ua.NodeClass.Variable:
                variables.append(waiting[-1])
        for start in range(0, len(variables), NODES_PER_CALL):
            part = variables[start : start + NODES_PER_CALL]
            values = await session.read_attributes([session.get_node(node) for node, _ in part])
            for (node, names), data in zip(part, values, strict=True):
                value = data.Value.Value if data.Value else None
                sensor = names[-1] if isinstance(value, int | float | None) else ""
                is_bad = data.StatusCode is not None and data.StatusCode.is_bad()
                text = data.StatusCode.name if data.StatusCode and is_bad else str(value)[:80]
                yield Variable(node.to_string(), "".join(path[-1:]), sensor, "/".join(names), text)
