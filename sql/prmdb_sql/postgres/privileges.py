"""Restricting published results to the roles that can read every row and column from which they were computed."""

from collections import defaultdict
from collections.abc import Sequence

from sqlglot import exp

from prmdb_sql import build
from prmdb_sql.errors import DatabaseError
from prmdb_sql.postgres import catalog
from prmdb_sql.postgres.catalog import PostgresRelation
from prmdb_sql.postgres.server import PostgresServer, format_write_to_file_fix

# PostgreSQL reserves this name, and its privilege functions accept it for the PUBLIC pseudo-role.
PUBLIC = "public"
_ROLES_QUERY = """
    SELECT CAST(rolname AS TEXT), rolsuper OR pg_has_role(oid, current_user, 'MEMBER') FROM pg_roles
    WHERE substr(rolname, 1, 3) <> 'pg_'
"""
_INHERITORS_QUERY = """
    SELECT CAST(rolname AS TEXT) FROM pg_roles
    WHERE substr(rolname, 1, 3) <> 'pg_' AND NOT rolsuper AND pg_has_role(oid, CAST($role AS NAME), 'USAGE')
"""
_COLUMN_READERS_QUERY = """
    SELECT CAST(r.name AS TEXT) FROM (SELECT rolname AS name FROM pg_roles UNION ALL SELECT 'public') AS r
    JOIN pg_class AS c ON c.oid = $oid
    WHERE has_schema_privilege(r.name, c.relnamespace, 'USAGE') AND NOT EXISTS (
        SELECT 1 FROM pg_attribute AS a WHERE a.attrelid = c.oid AND a.attnum > 0 AND NOT a.attisdropped
            AND has_column_privilege(c.oid, a.attnum, 'SELECT')
            AND NOT has_column_privilege(r.name, c.oid, a.attnum, 'SELECT')
    )
"""
_ROW_SECURITY_BYPASSERS_QUERY = """
    SELECT CAST(r.rolname AS TEXT) FROM pg_roles AS r JOIN pg_class AS c ON c.oid = $oid
    WHERE r.rolbypassrls OR NOT c.relforcerowsecurity AND pg_has_role(r.oid, c.relowner, 'USAGE')
"""
# A foreign table has a user mapping for each role, and a user-defined function can read anything.
_PROPERTIES_QUERY = """
    SELECT c.relrowsecurity,
        EXISTS (
            SELECT 1 FROM pg_options_to_table(c.reloptions) AS o
            WHERE CASE WHEN o.option_name = 'security_invoker' THEN CAST(o.option_value AS BOOLEAN) END
        ),
        c.relkind = 'f' OR c.relkind = 'v' AND (
            texticregexeq(pg_get_viewdef(c.oid), $session_functions) OR EXISTS (
                SELECT 1 FROM pg_rewrite AS r JOIN pg_depend AS d ON d.classid = r.tableoid AND d.objid = r.oid
                WHERE r.ev_class = c.oid AND d.refclassid = CAST('pg_proc' AS REGCLASS)
            )
        )
    FROM pg_class AS c WHERE c.oid = $oid
"""
_SESSION_FUNCTIONS = (
    r"\m(user|(current|session|system)_(user|role|setting)|getpgusername|pg_has_role|has_\w+_privilege)\M"
)
_VIEW_INPUTS_QUERY = """
    SELECT DISTINCT CAST(d.refobjid AS BIGINT) FROM pg_class AS v JOIN pg_rewrite AS r ON r.ev_class = v.oid
    JOIN pg_depend AS d ON d.classid = r.tableoid AND d.objid = r.oid AND d.refclassid = v.tableoid
    WHERE v.oid = $oid AND v.relkind = 'v' AND d.refobjid <> v.oid
"""
_GRANTS_QUERY = """
    SELECT coalesce(CAST(r.rolname AS TEXT), 'public'), CAST(g.col AS TEXT), (g.item).privilege_type = 'SELECT'
    FROM (
        SELECT NULL AS col, aclexplode(relacl) AS item FROM pg_class WHERE oid = $oid
        UNION ALL SELECT attname, aclexplode(attacl) FROM pg_attribute WHERE attrelid = $oid AND NOT attisdropped
    ) AS g LEFT JOIN pg_roles AS r ON r.oid = (g.item).grantee
    WHERE (g.item).grantee <> (SELECT relowner FROM pg_class WHERE oid = $oid)
"""
_RESULT_READERS_QUERY = """
    SELECT CAST(r.name AS TEXT) FROM (SELECT rolname AS name FROM pg_roles UNION ALL SELECT 'public') AS r
    WHERE substr(r.name, 1, 3) <> 'pg_' AND has_any_column_privilege(r.name, CAST($oid AS OID), 'SELECT')
"""


def restrict_results(
    server: PostgresServer, results: Sequence[PostgresRelation], sources: Sequence[exp.Table]
) -> list[str]:
    """Revoke every privilege on `results` from the roles that cannot read all of `sources`, and return their names.

    A revoked SELECT of PUBLIC or of a group is granted to those of its members that can read the sources.

    Raises:
        DatabaseError: A role that cannot read the sources can read a result through a privilege that cannot be revoked.
    """
    roles = dict(server.fetch_rows(build.template(_ROLES_QUERY)))
    authorized = {*roles, PUBLIC}
    for source in sources:
        ((oid,),) = server.fetch_rows(build.select({"oid": catalog.build_oid_lookup(source)}))
        # A source that was dropped during the run has no readers.
        authorized &= set() if oid is None else _find_source_readers(server, oid, authorized)
    authorized |= {name for name, can_act_as_runner in roles.items() if can_act_as_runner}

    inheritors = {PUBLIC: {*roles, PUBLIC}}

    def get_inheritors(role: str) -> set[str]:
        if role not in inheritors:
            inheritors[role] = {role, *_query_names(server, _INHERITORS_QUERY, role=role)}
        return inheritors[role]

    revoked_roles: set[str] = set()
    for result in results:
        readable_columns: dict[str, list[str | None]] = defaultdict(list)
        for grantee, column, is_select in server.fetch_rows(
            build.template(_GRANTS_QUERY, oid=build.literal(result.oid))
        ):
            if not get_inheritors(grantee) <= authorized:
                readable_columns[grantee] += [column] * is_select
        for grantee, columns in readable_columns.items():
            _revoke_all(server, result.relation, grantee)
            for member in sorted(get_inheritors(grantee) & authorized):
                if not roles.get(member) and get_inheritors(member) <= authorized:
                    for column in columns:
                        grant_select(server, result.relation, member, column)
        revoked_roles |= readable_columns.keys()
        if exposed_roles := _query_names(server, _RESULT_READERS_QUERY, oid=result.oid) - authorized:
            names = ", ".join(sorted(exposed_roles))
            problem = f"{result.schema}.{result.name} would be readable by {names}, who cannot read all of its source"
            fix = (
                "revoke that access (pg_read_all_data, or a grant made by another role), "
                f"or {format_write_to_file_fix()}"
            )
            raise DatabaseError(server.address.description, problem, fix)
    return sorted(revoked_roles)


def _find_source_readers(server: PostgresServer, oid: int, candidates: set[str], check_grants: bool = True) -> set[str]:
    """Return the `candidates` that see every row and column of the relation `oid` that the current role sees."""
    parameters = {"oid": build.literal(oid), "session_functions": build.literal(_SESSION_FUNCTIONS)}
    ((has_row_security, is_security_invoker, depends_on_role),) = server.fetch_rows(
        build.template(_PROPERTIES_QUERY, **parameters)
    )
    if depends_on_role:
        return set()
    readers = candidates & _query_names(server, _COLUMN_READERS_QUERY, oid=oid) if check_grants else set(candidates)
    if has_row_security:
        readers &= _query_names(server, _ROW_SECURITY_BYPASSERS_QUERY, oid=oid)
    for (input_oid,) in server.fetch_rows(build.template(_VIEW_INPUTS_QUERY, oid=build.literal(oid))):
        readers = _find_source_readers(server, input_oid, readers, check_grants=is_security_invoker)
    return readers


def _query_names(server: PostgresServer, query: str, **parameters: build.Scalar) -> set[str]:
    literals = {name: build.literal(value) for name, value in parameters.items()}
    return {name for (name,) in server.fetch_rows(build.template(query, **literals))}


def _make_principal(role: str) -> exp.GrantPrincipal:
    return exp.GrantPrincipal(this=exp.Var(this="PUBLIC") if role == PUBLIC else build.identifier(role))


def grant_select(
    server: PostgresServer, relation: exp.Table, role: str, column: str | None, may_grant: bool = False
) -> None:
    """Grant SELECT on `column` of `relation`, or on the whole relation if `column` is None."""
    privilege = exp.GrantPrivilege(this=exp.Var(this="SELECT"), expressions=column and [build.identifier(column)])
    principals = [_make_principal(role)]
    server.execute(exp.Grant(privileges=[privilege], securable=relation, principals=principals, grant_option=may_grant))


def _revoke_all(server: PostgresServer, relation: exp.Table, role: str) -> None:
    """Revoke the role's table and column privileges, and those that it granted to others."""
    privilege = exp.GrantPrivilege(this=exp.Var(this="ALL"))
    principals = [_make_principal(role)]
    server.execute(exp.Revoke(privileges=[privilege], securable=relation, principals=principals, cascade="CASCADE"))
