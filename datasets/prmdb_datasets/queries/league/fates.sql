-- Who wins the title, finishes in the top four and goes down, in one finished season. `simulate` runs it on each
-- season that it draws, in which `game` has the score of every game.
WITH side AS (
    SELECT
        unnest([home, away]) AS team,
        unnest([away, home]) AS opponent,
        unnest([home_goals, away_goals]) AS scored,
        unnest([away_goals, home_goals]) AS conceded,
        CASE WHEN scored > conceded THEN 3 WHEN scored = conceded THEN 1 ELSE 0 END AS points
    FROM game
),
record AS (
    SELECT team, sum(points) AS points, sum(scored - conceded) AS difference, sum(scored) AS scored
    FROM side
    GROUP BY team
),
-- The points that each team took from the teams that are level with it on all three.
head_to_head AS (
    SELECT own.team, sum(side.points) AS points
    FROM record AS own
    JOIN record AS rival USING (points, difference, scored)
    JOIN side ON side.team = own.team AND side.opponent = rival.team
    GROUP BY own.team
),
-- The name stands in for a play-off.
standing AS (
    SELECT
        team,
        row_number() OVER (
            ORDER BY record.points DESC, difference DESC, scored DESC, head_to_head.points DESC, team
        ) AS place,
        count(*) OVER () AS teams
    FROM record LEFT JOIN head_to_head USING (team)
)
SELECT team, fate
FROM standing, (VALUES ('title'), ('top four'), ('relegation')) AS fates (fate)
WHERE CASE fate WHEN 'title' THEN place = 1 WHEN 'top four' THEN place <= 4 ELSE place > teams - 3 END
