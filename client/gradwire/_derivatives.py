"""The derivative calls that a session and a bare client both have."""

from typing import Any, Unpack

from gradwire._document import Document, Ref
from gradwire._modes import call
from gradwire._options import ReadOptions, Refs, Values
from gradwire._requests import listed
from gradwire._results import Arrays, Hessian, Hvp, Jacobian, Jvp, incoming
from gradwire_server.protocol.messages import CheckReply


class Derivatives:
    async def _compute(self, route: str, **fields: Any) -> tuple[Any, Document]:
        raise NotImplementedError

    @call
    async def jvp(self, of: Ref, tangents: Values, **options: Unpack[ReadOptions]) -> Jvp:
        """How fast `of` changes as nodes move along their tangents."""
        reply, document = await self._compute("jvp", of=of, tangents=tangents, **options)
        return Jvp(Arrays(reply["values"], document.name)[of], incoming(reply["tangent"]))

    @call
    async def hvp(self, of: Ref, tangents: Values, **options: Unpack[ReadOptions]) -> Hvp:
        """The product of a scalar's Hessian with a vector."""
        reply, document = await self._compute("hvp", of=of, tangents=tangents, **options)
        return Hvp(Arrays(reply["values"], document.name)[of], Arrays(reply["products"], document.name))

    @call
    async def jacobian(
        self, of: Ref, wrt: Refs | None = None, *, flat: bool = False, **options: Unpack[ReadOptions]
    ) -> Jacobian:
        """Every partial derivative: by node, or with `flat` as one matrix."""
        reply, document = await self._compute("jacobian", of=of, wrt=listed(wrt), flat=flat, **options)
        values, blocks = (Arrays(reply.get(part, {}), document.name) for part in ("values", "jacobians"))
        return Jacobian(values[of], incoming(reply["matrix"]) if flat else None, blocks)

    @call
    async def hessian(
        self, of: Ref, wrt: Refs | None = None, *, flat: bool = False, **options: Unpack[ReadOptions]
    ) -> Hessian:
        """A scalar's gradients and second derivatives: by pair of nodes, or with `flat` as one matrix."""
        reply, document = await self._compute("hessian", of=of, wrt=listed(wrt), flat=flat, **options)
        values, gradients = (Arrays(reply[part], document.name) for part in ("values", "gradients"))
        blocks = {name: Arrays(row, document.name) for name, row in reply.get("hessians", {}).items()}
        return Hessian(values[of], incoming(reply["matrix"]) if flat else None, gradients, blocks)

    @call
    async def check(self, of: Ref, wrt: Refs | None = None, **options: Unpack[ReadOptions]) -> CheckReply:
        """Hold gradients against finite differences."""
        return CheckReply.read((await self._compute("check", of=of, wrt=listed(wrt), **options))[0])
