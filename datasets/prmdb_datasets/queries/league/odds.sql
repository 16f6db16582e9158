-- The result of fates.sql, with a row for each team. A blank is a fate that the team met in no season drawn.
SELECT
    team,
    printf('%5.1f%%', 100 * max(probability) FILTER (fate = 'title')) AS title,
    printf('%5.1f%%', 100 * max(probability) FILTER (fate = 'top four')) AS top_four,
    printf('%5.1f%%', 100 * max(probability) FILTER (fate = 'relegation')) AS relegation,
    printf('± %.1f', 100 * max(error)) AS largest_error
FROM fates
GROUP BY team
ORDER BY
    max(probability) FILTER (fate = 'title') DESC,
    max(probability) FILTER (fate = 'top four') DESC,
    max(probability) FILTER (fate = 'relegation') NULLS FIRST,
    team
