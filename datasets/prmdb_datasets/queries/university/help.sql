-- A scenario for each help that could be given to each of the ten students whose grades so far are lowest.
WITH struggling AS (
    SELECT student_id
    FROM registration
    GROUP BY student_id
    ORDER BY avg(CASE grade WHEN 'A' THEN 4 WHEN 'B' THEN 3 WHEN 'C' THEN 2 WHEN 'F' THEN 0 END), student_id
    LIMIT 10
),
taken AS (
    SELECT *, student_id || ', ' || course_id AS key FROM registration JOIN struggling USING (student_id)
),
-- Tutoring and a new teacher are only for exams still to come: `set` on a graded row would rewrite the past.
help AS (
    SELECT student_id, student_id || ': tutoring in ' || course_id AS scenario,
        'set' AS action, 'Registration' AS class, key, 'tutored' AS attribute, 'true' AS value
    FROM taken WHERE grade IS NULL
    UNION ALL
    SELECT student_id, student_id || ': ' || course_id || ' with ' || professor.id,
        'set', 'Registration', key, 'professor', professor.id
    FROM taken JOIN professor ON professor.id <> professor_id WHERE grade IS NULL
    UNION ALL
    SELECT student_id, student_id || ': resit of ' || course_id, 'add', 'Resit', key, NULL, NULL
    FROM taken WHERE grade IN ('F', 'C')
)
SELECT scenario, action, class, key, attribute, value FROM help
UNION ALL
SELECT scenario, 'ask', 'Student', student_id, 'at_risk', NULL FROM help
ORDER BY scenario, class
