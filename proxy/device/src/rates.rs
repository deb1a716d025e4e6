//! InfiniBand's rate codes (`ibv_rate`).

/// Each rate in Gbit/s, with its code.
pub const RATES: [(f64, u8); 23] = [
    (2.5, 2),
    (5.0, 5),
    (10.0, 3),
    (14.0, 11),
    (20.0, 6),
    (25.0, 15),
    (28.0, 19),
    (30.0, 4),
    (40.0, 7),
    (50.0, 20),
    (56.0, 12),
    (60.0, 8),
    (80.0, 9),
    (100.0, 16),
    (112.0, 13),
    (120.0, 10),
    (168.0, 14),
    (200.0, 17),
    (300.0, 18),
    (400.0, 21),
    (600.0, 22),
    (800.0, 23),
    (1200.0, 24),
];

/// The rate that `code` stands for, in Gbit/s.
pub fn gigabits(code: u8) -> Option<f64> {
    RATES.iter().find(|rate| rate.1 == code).map(|rate| rate.0)
}
