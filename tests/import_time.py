"""A contract for import-linter: importing these modules does not import those."""

import ast
from functools import cache
from importlib.util import find_spec
from pathlib import Path

from importlinter import Contract, ContractCheck, fields, output


@cache
def lines_in_functions(module):
    tree = ast.parse(Path(find_spec(module).origin).read_bytes())
    functions = (node for node in ast.walk(tree) if isinstance(node, ast.FunctionDef))
    return {line for node in functions for line in range(node.lineno, node.end_lineno + 1)}


class LightImports(Contract):
    """Unlike ``forbidden``, this allows imports inside functions, which cost nothing until used."""

    package = fields.StringField()
    heavy = fields.SetField(subfield=fields.StringField())

    def check(self, graph, verbose):
        chains = {name: [name] for name in (self.package, *graph.find_descendants(self.package))}
        pending = list(chains)
        for module in pending:
            for name in graph.find_modules_directly_imported_by(module) - chains.keys():
                details = graph.get_import_details(importer=module, imported=name)
                if {each["line_number"] for each in details} - lines_in_functions(module):
                    chains[name] = [*chains[module], name]
                    pending.append(name)
        broken = [chains[name] for name in self.heavy if name in chains]
        return ContractCheck(kept=not broken, metadata={"chains": broken})

    def render_broken_contract(self, check):
        for chain in check.metadata["chains"]:
            output.print_error(" -> ".join(chain))
