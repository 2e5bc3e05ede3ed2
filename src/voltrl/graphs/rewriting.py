from voltrl.graphs.tape import Tape


def rewritten(tape: Tape) -> Tape:
    return tape
