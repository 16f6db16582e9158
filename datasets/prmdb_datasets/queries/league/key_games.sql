-- The games whose result adds most to a team's odds or takes most away, for its fate that is nearest to an even chance.
-- The variable `team` chooses the team. Without it, this follows the title race.
WITH race AS (
    SELECT team, fate
    FROM outcomes
    WHERE coalesce(team = getvariable('team'), fate = 'title') AND baseline > 0
    ORDER BY abs(baseline - 0.5), team, fate
    LIMIT 1
)
SELECT
    team,
    fate,
    split_part(scenario, ': ', 1) AS game,
    printf('%+5.1f%%', 100 * max(delta) FILTER (scenario LIKE '%: home')) AS home_win,
    printf('%+5.1f%%', 100 * max(delta) FILTER (scenario LIKE '%: draw')) AS draw,
    printf('%+5.1f%%', 100 * max(delta) FILTER (scenario LIKE '%: away')) AS away_win,
    printf('± %.1f', 100 * max(error)) AS largest_error
FROM outcomes JOIN race USING (team, fate)
GROUP BY team, fate, game
ORDER BY max(delta) - min(delta) DESC, game
LIMIT 8
