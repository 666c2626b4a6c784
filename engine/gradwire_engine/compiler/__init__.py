"""From primitives to a tape: lowering to statements, fusion, loop layout, a memory plan, assembly."""
