"""The derivative calls that are the same on a session and on a client, which computes them without one."""

from typing import Any, Unpack

from gradwire._calls import remote_call
from gradwire._options import ReadOptions, Refs, Values
from gradwire._requests import as_list
from gradwire._results import Arrays, Hessian, Hvp, Jacobian, Jvp, from_wire_array, from_wire_matrix
from gradwire_server.protocol.messages import CheckReply
from gradwire_server.protocol.serialization import NameTable, Ref


class DerivativeCalls:
    async def _compute(self, route: str, **fields: Any) -> tuple[Any, NameTable]:
        """Send the call, and return the reply with the table that names its tensors."""
        raise NotImplementedError

    @remote_call
    async def jvp(self, of: Ref, tangents: Values, **options: Unpack[ReadOptions]) -> Jvp:
        """Compute a Jacobian-vector product: how fast `of` changes as the nodes in `tangents` move along them."""
        reply, table = await self._compute("jvp", of=of, tangents=tangents, **options)
        return Jvp(Arrays(reply["values"], table.name_of)[of], from_wire_array(reply["tangent"]))

    @remote_call
    async def hvp(self, of: Ref, tangents: Values, **options: Unpack[ReadOptions]) -> Hvp:
        """Multiply the Hessian of the scalar `of` by the vector `tangents`, without forming the Hessian."""
        reply, table = await self._compute("hvp", of=of, tangents=tangents, **options)
        return Hvp(Arrays(reply["values"], table.name_of)[of], Arrays(reply["products"], table.name_of))

    @remote_call
    async def jacobian(
        self,
        of: Ref,
        wrt: Refs | None = None,
        *,
        flat: bool = False,
        sparse: bool = False,
        **options: Unpack[ReadOptions],
    ) -> Jacobian:
        """Compute every partial derivative of `of` with respect to `wrt`, by default the trainable parameters.

        The result has one block for each node in `jacobians`, or with `flat` a single `matrix`. With `sparse`
        it has that matrix in sparse form, as `sparse`.
        """
        reply, table = await self._compute(
            "jacobian", of=of, wrt=as_list(wrt), flat=flat, sparse=sparse or None, **options
        )
        return Jacobian(
            Arrays(reply["values"], table.name_of)[of],
            from_wire_matrix(reply.get("matrix")),
            Arrays(reply.get("jacobians", {}), table.name_of),
        )

    @remote_call
    async def hessian(
        self,
        of: Ref,
        wrt: Refs | None = None,
        *,
        flat: bool = False,
        sparse: bool = False,
        **options: Unpack[ReadOptions],
    ) -> Hessian:
        """Compute a scalar's first and second derivatives with respect to `wrt`, by default the trainable parameters.

        The result has one block for each pair of nodes, or with `flat` a single `matrix`. With `sparse`
        it has that matrix in sparse form, as `sparse`.
        """
        reply, table = await self._compute(
            "hessian", of=of, wrt=as_list(wrt), flat=flat, sparse=sparse or None, **options
        )
        return Hessian(
            Arrays(reply["values"], table.name_of)[of],
            from_wire_matrix(reply.get("matrix")),
            Arrays(reply["gradients"], table.name_of),
            {name: Arrays(row, table.name_of) for name, row in reply.get("hessians", {}).items()},
        )

    @remote_call
    async def check(self, of: Ref, wrt: Refs | None = None, **options: Unpack[ReadOptions]) -> CheckReply:
        """Compare the gradients of `of` with finite differences, and report how well they agree."""
        reply, _ = await self._compute("check", of=of, wrt=as_list(wrt), **options)
        return CheckReply.read(reply)
