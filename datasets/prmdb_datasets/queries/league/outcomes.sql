-- A scenario for each way that each remaining game can end.
SELECT
    home || ' v ' || away || ': ' || result AS scenario,
    'observe' AS action,
    'Game' AS class,
    home || ', ' || away AS key,
    'result' AS attribute,
    result AS value
FROM game, (VALUES ('home'), ('draw'), ('away')) AS results (result)
WHERE home_goals IS NULL
ORDER BY round, home, result DESC
