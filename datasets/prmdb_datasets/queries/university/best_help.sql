-- For each student, the help that lowers the risk most, and the least risk that each kind of help can reach.
SELECT
    split_part(scenario, ': ', 1) AS student,
    printf('%5.1f%%', 100 * max(baseline)) AS risk,
    printf('%5.1f%%', 100 * min(probability) FILTER (scenario LIKE '%: tutoring in %')) AS tutoring,
    printf('%5.1f%%', 100 * min(probability) FILTER (scenario LIKE '%: resit of %')) AS resit,
    printf('%5.1f%%', 100 * min(probability) FILTER (scenario LIKE '% with %')) AS new_teacher,
    first(split_part(scenario, ': ', 2) ORDER BY delta, scenario) FILTER (delta < 0) AS best_help
FROM help
WHERE state = 'true'
GROUP BY student
ORDER BY round(max(baseline), 9) DESC, student
