mod histories;
mod jinja;
mod messages;
mod tools;
