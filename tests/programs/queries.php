<?php
// Has PostgreSQL reverse each line of the input, with pdo_pgsql.

declare(strict_types=1);

$query = (new PDO('pgsql:'))->prepare('SELECT reverse(?)');
foreach (file('php://stdin', FILE_IGNORE_NEW_LINES) as $line) {
    $query->execute([$line]);
    echo $query->fetchColumn(), "\n";
}
