data:
  label: rating
  item: [movie_id, title, genres]
  features: {timestamp: ignore}
reading:
  columns: [user_id, movie_id, rating, timestamp]
  join:
    - {file: users.dat, columns: [user_id, gender, age, occupation, zip]}
    - {file: movies.dat, columns: [movie_id, title, genres], encoding: latin-1}
model: {name: fm}
