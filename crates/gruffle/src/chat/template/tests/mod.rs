mod jinja;
mod messages;
