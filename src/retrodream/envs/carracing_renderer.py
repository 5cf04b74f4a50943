"""Renders CarRacing's frames, pixel for pixel, in a third of Gymnasium's time.

Gymnasium allocates a 1000×800 surface per frame, processes some 700 shapes to show about 30, flips the
entire surface and loads a font.
"""

import cmath
import functools
from typing import Any

import numpy as np
import pygame
from gymnasium.envs.box2d.car_racing import PLAYFIELD, SCALE, STATE_H, STATE_W, WINDOW_H, WINDOW_W, ZOOM

EDGE_PIXELS = 3
DASHBOARD = pygame.Rect(0, WINDOW_H * 7 // 8, WINDOW_W, WINDOW_H // 8)
MAX_WHEEL_SPEED = 380  # its bar leaves the dashboard at 400
SCREEN_CORNERS = np.array([0, WINDOW_W, WINDOW_H * 1j, WINDOW_W + WINDOW_H * 1j])


class CarRacingRenderer:
    def __init__(self, env: Any) -> None:
        self._env, self._render_with_gymnasium = env, env._render
        self._track: object = None
        self._world_surface, self._dashboard_surface, self._font = _get_shared_resources()

    def render_frame(self) -> np.ndarray:
        """Return uint8 [96, 96, 3]."""
        env = self._env
        if max(wheel.omega for wheel in env.car.wheels) > MAX_WHEEL_SPEED:
            return self._render_with_gymnasium("state_pixels")
        # `smoothscale` scales the width first, so the flip and the dashboard can be applied after that pass.
        surface = pygame.transform.flip(_scale_width(self._render_world()), False, True)
        surface.blit(_scale_width(self._render_dashboard()), DASHBOARD.topleft)
        return env._create_image_array(surface, (STATE_W, STATE_H))

    def _render_world(self) -> pygame.Surface:
        env = self._env
        if env.road_poly is not self._track:
            self._cache_shapes()
        angle, zoom = (-env.car.hull.angle, 0.1 * SCALE * max(1 - env.t, 0) + ZOOM * SCALE * min(env.t, 1))
        scroll = pygame.math.Vector2([-axis * zoom for axis in env.car.hull.position]).rotate_rad(angle)
        transform = zoom, (WINDOW_W / 2 + scroll[0], WINDOW_H / 4 + scroll[1]), angle
        rotation, translation = cmath.rect(zoom, angle), complex(*transform[1])
        corners = self._corners * rotation + translation
        is_visible = _overlaps_screen(corners.real, WINDOW_W) & _overlaps_screen(corners.imag, WINDOW_H)
        # The first shape is the playfield, which usually fills the screen.
        is_visible[0] = (
            np.abs(((SCREEN_CORNERS - translation) / rotation).view(float)).max() > PLAYFIELD - EDGE_PIXELS / zoom
        )
        env.surf = self._world_surface
        env.surf.fill(0 if is_visible[0] else list(map(int, env.bg_color)))
        for index in np.flatnonzero(is_visible):
            polygon, color, clip = self._shapes[index]
            env._draw_colored_polygon(env.surf, polygon, list(map(int, color)), *transform, clip)
        env.car.draw(env.surf, *transform, draw_particles=False)
        return env.surf

    def _render_dashboard(self) -> pygame.Surface:
        env = self._env
        env.surf = self._dashboard_surface
        env._render_indicators(WINDOW_W, WINDOW_H)
        text = self._font.render(f"{env.reward:04.0f}", True, "white", "black")
        env.surf.blit(text, text.get_rect(center=(60, DASHBOARD.centery)))
        return env.surf.subsurface(DASHBOARD)

    def _cache_shapes(self) -> None:
        env, shapes = self._env, []
        env.surf = self._world_surface
        env._draw_colored_polygon = lambda _, polygon, color, *transform, clip=True: shapes.append(
            (polygon, color, clip)
        )
        env._render_road(1, (0, 0), 0)
        del env._draw_colored_polygon
        # The road comes last. Keep its own colors, which change in place as the car visits a tile.
        self._shapes = shapes[: -len(env.road_poly)] + [(*tile, True) for tile in env.road_poly]
        self._corners = np.array([polygon for polygon, *_ in self._shapes]).dot([1, 1j]).T.copy()
        self._track = env.road_poly


@functools.cache
def _get_shared_resources() -> tuple[pygame.Surface, pygame.Surface, pygame.font.Font]:
    """Return surfaces and a font that a process's environments share, so that they stay in the CPU cache."""
    pygame.font.init()
    world_surface, dashboard_surface = (pygame.Surface((WINDOW_W, WINDOW_H)) for _ in range(2))
    return world_surface, dashboard_surface, pygame.font.Font(pygame.font.get_default_font(), 42)


def _scale_width(surface: pygame.Surface) -> pygame.Surface:
    return pygame.transform.smoothscale(surface, (STATE_W, surface.get_height()))


def _overlaps_screen(coordinates: np.ndarray, size: int) -> np.ndarray:
    """Return whether shapes [corners, N], with their antialiased edges, overlap the screen along one axis."""
    return (coordinates.max(0) > -EDGE_PIXELS) & (coordinates.min(0) < size + EDGE_PIXELS)
